"""What every other part needs: errors, atomic files, threads and tasks."""
