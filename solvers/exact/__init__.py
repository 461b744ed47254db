"""The integer program, its relaxations, and the two engines that solve them."""
