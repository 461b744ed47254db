"""The engines that solve an integer program, HiGHS and CP-SAT, and the process that they run in."""
