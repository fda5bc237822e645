"""What every layer uses: errors, options, nested values, atomic writes and signals."""
