"""What makes labels better and measures them: search, the vote, calibration and reports."""
