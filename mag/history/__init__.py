"""Past requests, without their text: what is kept of each, the file, and sums over it."""
