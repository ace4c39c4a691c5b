-- An arm's totals beyond its record in key.counts. An arm that has none stores none. They are a
-- list: its cancelled decisions, its clipped rewards, and for each metric its observations, sum and
-- clipped reports. Each function takes the context of experiment.lua.
local experiment = require('experiment')
local protocol = require('protocol')
local format = string.format

local ARMS_AT_ONCE = 1000

-- With at least so many numbers. These two also serve for such a list in another `field`.
local function read(context, arm, length, field)
  local numbers = {}
  local text = experiment.get(context, 'meta', field or format(protocol.EXTRAS_FIELD, arm))
  for word in string.gmatch(text or '', '%S+') do
    numbers[#numbers + 1] = protocol.read_number('meta', word)
  end
  for i = #numbers + 1, length do numbers[i] = 0 end
  return numbers
end

local function write(context, arm, numbers, field)
  local text = format(string.rep(' %.17g', #numbers), unpack(numbers))
  experiment.set(context, 'meta', field or format(protocol.EXTRAS_FIELD, arm), text)
end

-- As one text.
local function of_all(context, arms)
  local texts = {}
  for first = 1, arms, ARMS_AT_ONCE do
    local fields = {}
    for arm = first, math.min(first + ARMS_AT_ONCE - 1, arms) do
      fields[#fields + 1] = format(protocol.EXTRAS_FIELD, arm)
    end
    for i, text in ipairs(redis.call('HMGET', context.key.meta, unpack(fields))) do
      if text then texts[#texts + 1] = format(';%d%s', first + i - 1, text) end
    end
  end
  return table.concat(texts)
end

return {read = read, write = write, of_all = of_all}
