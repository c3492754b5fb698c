"""Files and folders, on local disks and in object stores, behind one interface."""
