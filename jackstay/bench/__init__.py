"""`jackstay bench`: the same requests to several servers, in turns."""
