# Static, so that a copy runs for a user who cannot read the build folder.
executable('filler', 'filler.c', dependencies: tstage_static_dep)
