"""`alma serve`: a thin layer of routes, a log and a page over the fitted model."""
