executable(
  'guest',
  'colocation.c',
  'confinement.c',
  'init.c',
  'placement.c',
  'support.c',
  include_directories: include_directories('../../device'),
  dependencies: [tstage_static_dep, device_dep, numa_dep, jansson_dep],
)
