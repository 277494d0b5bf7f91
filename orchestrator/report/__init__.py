"""Results for people: tables, plots and the terminal."""
