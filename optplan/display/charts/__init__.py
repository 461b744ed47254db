"""The charts of a plan. Importing any of them imports matplotlib, which takes half a second."""
