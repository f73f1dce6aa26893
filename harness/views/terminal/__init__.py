"""What users see in a terminal. Results go to standard output; progress and notes go to standard error."""
