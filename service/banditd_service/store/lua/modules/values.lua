-- Numbers the values of each attribute, in the order of their first decisions.
local experiment = require('experiment')
local protocol = require('protocol')
local format = string.format

local WORK_PER_VALUE, BYTES_PER_WORK = 5, 20

-- Takes the context of serve.lua. Returns a function from a CONTEXT to its VALUES. It numbers new
-- values, so it is only for a pull.
return function(context)
  local function number_of(attribute, value)
    if value == '' then return protocol.MISSING_VALUE end
    if value == protocol.OTHER then return protocol.OTHER_VALUE end
    local field = format(protocol.VALUE_FIELD, attribute, value)
    local known = experiment.get(context, 'values', field)
    if known then return protocol.read_number('values', known) end
    local count = protocol.read_number('values', experiment.get(context, 'values', attribute) or 0)
    if count >= protocol.MOST_VALUES then return protocol.OTHER_VALUE end
    experiment.set(context, 'values', attribute, count + 1)
    experiment.set(context, 'values', field, count + 1)
    return count + 1
  end

  local attributes, digits_of = context.settings.attributes, {}
  local pattern = string.rep('([^,]*),', attributes)
  for attribute = 1, attributes do
    digits_of[attribute] = setmetatable({}, {__index = function(known, value)
      known[value] = format('%02x', number_of(attribute, value))
      context.work = context.work + WORK_PER_VALUE + #value / BYTES_PER_WORK
      return known[value]
    end})
  end

  return function(text)
    local list = {string.match(text, pattern)}
    for attribute = 1, attributes do list[attribute] = digits_of[attribute][list[attribute]] end
    return '/' .. table.concat(list)
  end
end
