"""What is worked out before anything runs: fusion, costs, placement and memory layout."""
