"""Each front end turns its protocol into a `Request`, and `Output`s back."""
