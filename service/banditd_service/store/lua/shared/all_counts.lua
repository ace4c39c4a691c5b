-- Five numbers an arm: its number, whether it is active, pulls, observations and reward sum.
local function all_counts()
  return table.concat(redis.call('HGETALL', key.counts), ' ')
end
