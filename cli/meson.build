tstage_cli = executable(
  'tstage',
  'arguments.c',
  'check.c',
  'doctor.c',
  'doctor_host.c',
  'doctor_limits.c',
  'keeper.c',
  'loaders.c',
  'lock.c',
  'main.c',
  'metrics.c',
  'objects.c',
  'private_brokers.c',
  'reading.c',
  'report.c',
  'run.c',
  'status.c',
  'stores.c',
  'support.c',
  'survey.c',
  'text.c',
  'top.c',
  'wait.c',
  dependencies: [tstage_static_dep, platform_dep, jansson_dep, dl_dep],
  install: true,
)

# `tstage run` starts the tstaged beside it, in the build tree as after installation.
custom_target(
  input: tstaged,
  output: 'tstaged',
  command: ['ln', '-sfr', '@INPUT@', '@OUTPUT@'],
  build_by_default: true,
)

if not get_option('python')
  install_man('man/tstage.1', 'man/tstaged.8', 'man/tstage-hugepages.8')
  foreach name : ['tstage', 'tstaged']
    install_data(
      'completion.bash',
      rename: name,
      install_dir: get_option('datadir') / 'bash-completion/completions',
    )
  endforeach
endif
