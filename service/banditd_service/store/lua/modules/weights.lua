-- The uniform draw, where the arms' weights differ.
local experiment = require('experiment')

local weights, known = experiment.settings.weights, {}

local function urn_of(arms)
  local ends, total = {}, 0
  for i, arm in ipairs(arms) do
    total = total + weights[arm]
    ends[i] = total
  end
  experiment.work = experiment.work + #arms

  local function draw()
    local point, low, high = math.random() * total, 1, #arms
    while low < high do
      local middle = math.floor((low + high) / 2)
      if point < ends[middle] then high = middle else low = middle + 1 end
    end
    return arms[low]
  end

  return {draw = draw, chance_of = function(arm) return weights[arm] / total end}
end

-- From a view's eligible arms, and the exclusions that left those, to {draw(), which gives an arm;
-- chance_of(arm)}.
return function(arms, excluded)
  local name = excluded and excluded.listed or ''
  known[name] = known[name] or urn_of(arms)
  return known[name]
end
