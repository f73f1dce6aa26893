"""What people and other programs see of results: the terminal, the page, charts and exports."""
