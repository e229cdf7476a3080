"""A request's path from validation to the final check, with no Triton and no backend in it."""
