"""Memory maps at chosen addresses, reading ahead in them, and counts of this process's disk reads."""

from . import system

MAPS_FOLLOW_WRITES, RESIZES_MAPPED_FILES = system.MAPS_FOLLOW_WRITES, system.RESIZES_MAPPED_FILES
map_files, map_writable = system.map_files, system.map_writable
read_ahead, major_faults, blocks_read = system.read_ahead, system.major_faults, system.blocks_read
