from ort_trainer._torch.watch.tripwires import ContentsTripwire, StorageTripwire

MemoryWatch = StorageTripwire
ContentsWatch = ContentsTripwire
