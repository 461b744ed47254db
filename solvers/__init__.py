"""How the problem is solved. A solver reads a `Problem` and knows nothing of tables."""
