"""How a loader makes batches: epochs, workers, prefetching and the copy to a device."""
