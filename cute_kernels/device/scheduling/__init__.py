"""What a scheduler runs on in a kernel: its worker, and the queue that takes its work tiles."""
