"""Arrays in space: geometry, the brain, intensities, slices and pictures."""
