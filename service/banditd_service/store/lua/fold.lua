-- Replaces the sums of the folded periods with sums that reach further.
--
-- KEYS   the experiment's
-- ARGV   its etag; the round before which the stored sums end, and the new ones; the new sums
-- reply  empty
--
-- It does nothing if another replica has folded since, or has merged across the new end.
local experiment = require('experiment')
local protocol = require('protocol')

local was_before, before, sums = unpack(ARGV, 2, 4)

local refusal = experiment.open(ARGV[1])
if refusal then return refusal end
local key = experiment.key
if (redis.call('HGET', key.meta, 'folded_before') or '0') ~= was_before then return {} end
if #redis.call('ZRANGEBYSCORE', key.buckets, before, before) == 0 then return {} end

experiment.write_even_when_full()
redis.call('HSET', key.meta, 'format', protocol.NEWEST_FORMAT,
  'folded_before', before, 'folded', sums)
return {}
