"""Chat templates: what one can do is found by probing, and a chat is reshaped to fit it."""
