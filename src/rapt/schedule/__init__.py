"""Work planning on the device. Only the names below are public."""

from rapt.schedule.assign.call import assign_tiles
from rapt.schedule.assign.records import TileAssignment

__all__ = ["TileAssignment", "assign_tiles"]
