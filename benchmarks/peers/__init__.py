"""What users would otherwise run. None of it imports the harness."""
