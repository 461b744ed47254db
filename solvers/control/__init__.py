"""What steers a solve: its settings, its budget, the incumbent, its threads and Ctrl-C."""
