"""`report.html`: one file with a folder's tables, charts and answers, and the commands that repeat its runs."""
