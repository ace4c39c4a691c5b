local experiment = require('experiment') -- # SHIM
return {
  now = experiment.server_time, write_even_when_full = experiment.write_even_when_full,
  start_hashes = experiment.start_hashes,
}
