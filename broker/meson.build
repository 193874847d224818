broker_sources = files(
  'connection.c',
  'container.c',
  'gpu.c',
  'growth.c',
  'host.c',
  'listener.c',
  'log.c',
  'loop.c',
  'members.c',
  'objects.c',
  'options.c',
  'region.c',
  'requests.c',
  'restore.c',
  'status.c',
  'store.c',
  'upkeep.c',
  'usage.c',
)
broker_main = files('main.c')

tstaged = executable(
  'tstaged',
  broker_sources + broker_main,
  dependencies: [shm_dep, device_pages_dep, jansson_dep],
  install: true,
)
