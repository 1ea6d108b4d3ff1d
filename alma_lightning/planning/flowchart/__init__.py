"""Growing a flowchart: the rows that teach it, the splits worth trying, the cheapest tree, and its policy."""
