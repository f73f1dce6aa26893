"""The results folder, its journals, and the tables built from them. It never imports torch."""
