"""What every layer uses: steps, units, options and chance."""
