configure_file(
  input: 'hugepages',
  output: 'tstage-hugepages',
  configuration: {'VERSION': meson.project_version()},
  install_dir: get_option('bindir'),
)

# systemd looks under lib, whatever libdir is.
configure_file(
  input: 'systemd/tstage.service.in',
  output: 'tstage.service',
  configuration: {'BINDIR': get_option('prefix') / get_option('bindir')},
  install_dir: 'lib/systemd/system',
)
install_data('systemd/var-lib-tstage.mount', install_dir: 'lib/systemd/system')
install_data('systemd/sysusers.conf', rename: 'tstage.conf', install_dir: 'lib/sysusers.d')

install_subdir('slurm', install_dir: get_option('datadir') / 'tstage')
