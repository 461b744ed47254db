"""Makes a problem smaller before it is solved, and gives the quick bound."""
