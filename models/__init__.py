"""What the problem is: tables, hardware, candidate splits and their costs. No solver and no torch."""
