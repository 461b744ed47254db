"""Tables of raw ids: a directory gives each id a slot, and an ordinary lookup has a row for each slot."""
