-- Numbers the values of each attribute, in the order of their first decisions.
local experiment = require('experiment')
local protocol = require('protocol')
local format = string.format

local WORK_PER_VALUE, BYTES_PER_WORK = 5, 20

-- Takes the context of serve.lua. Returns a table from a CONTEXT to its VALUES. Looking one up
-- numbers its new values, so that is only for a pull.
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

  local digits_of = {} -- by attribute and value

  return setmetatable({}, {__index = function(known, text)
    local values, attribute = '/', 0
    for value in string.gmatch(text, '([^,]*),') do
      attribute = attribute + 1
      local digits = digits_of[attribute] or {}
      digits_of[attribute] = digits
      digits[value] = digits[value] or format('%02x', number_of(attribute, value))
      values = values .. digits[value]
    end
    context.work = context.work + attribute * WORK_PER_VALUE + #text / BYTES_PER_WORK
    known[text] = values
    return values
  end})
end
