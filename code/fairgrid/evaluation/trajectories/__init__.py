"""Loading users' episodes from files, tables and run directories."""
