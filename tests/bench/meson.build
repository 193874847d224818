iceoryx = cc.find_library('iceoryx_binding_c', required: false)
if not iceoryx.found()
  subdir_done()
endif

# Iceoryx has no pkg-config file, and keeps its headers in a folder named after its release.
iceoryx_headers = run_command('sh', '-c', 'ls -d /usr/include/iceoryx/v* | tail -n 1', check: true)
iceoryx_dep = declare_dependency(
  dependencies: iceoryx,
  compile_args: ['-isystem', iceoryx_headers.stdout().strip()],
)

executable(
  'trial',
  'channel_floors.c',
  'channel_iceoryx.c',
  'channel_tstage.c',
  'measure_channels.c',
  'measure_connect.c',
  'measure_crowds.c',
  'measure_feed.c',
  'measure_lease.c',
  'measure_mutex.c',
  'measure_write.c',
  'trial.c',
  dependencies: [
    tstage_dep,
    threads_dep,
    jansson_dep,
    iceoryx_dep,
    dpdk_ring_dep,
    cc.find_library('rte_ring'),
    cc.find_library('rte_eal'),
  ],
)
