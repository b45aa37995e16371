"""What any layer may need of the process: logging, progress bars, threads, atomic writes and extras."""
