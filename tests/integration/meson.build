executable('warm', 'warm.c', link_args: '-Wl,--wrap=malloc', dependencies: tstage_static_dep)
executable('hand_off', 'hand_off.c', dependencies: [tstage_dep, threads_dep])
