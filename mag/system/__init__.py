"""What differs between operating systems. No other package asks which one it runs on."""
