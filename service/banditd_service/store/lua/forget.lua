-- Removes every id of a person. Nothing else names them, so their decision is then nobody's.
--
-- KEYS   those that every experiment has
-- ARGV   one of the ids, by its keyed hash
-- reply  how many fields were removed
local experiment = require('experiment')
local protocol = require('protocol')
local units = require('units')

local refusal = experiment.open('')
if refusal then return refusal end

local person = string.match(experiment.get('units', ARGV[1]) or '', protocol.READ_ALIAS)
  or ARGV[1]
local fields = {}
for _, id in ipairs({person, unpack(units.aliases_of(person))}) do
  fields[#fields + 1], fields[#fields + 2] = id, id .. protocol.ALIASES
end
return {redis.call('HDEL', experiment.key.units, unpack(fields))}
