"""What differs on the device between the forms of a call: dense, ragged, masked, gathered or listed."""
