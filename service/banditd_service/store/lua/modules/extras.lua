-- An arm's totals beyond its record in key.counts. An arm that has none stores none. They are a
-- list: its cancelled decisions, its clipped rewards, and for each metric its observations, sum and
-- clipped reports.
local experiment = require('experiment')
local protocol = require('protocol')
local format = string.format

-- With at least so many numbers. These two also serve for such a list in another `field`.
local function read(arm, length, field)
  local numbers = {}
  local text = experiment.get('meta', field or format(protocol.EXTRAS_FIELD, arm))
  for word in string.gmatch(text or '', '%S+') do
    numbers[#numbers + 1] = protocol.read_number('meta', word)
  end
  for i = #numbers + 1, length do numbers[i] = 0 end
  return numbers
end

local function write(arm, numbers, field)
  local text = format(string.rep(' %.17g', #numbers), unpack(numbers))
  experiment.set('meta', field or format(protocol.EXTRAS_FIELD, arm), text)
end

return {read = read, write = write}
