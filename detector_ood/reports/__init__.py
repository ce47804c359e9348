"""Results for people: terminal tables, annotated pictures, plots and the HTML report."""
