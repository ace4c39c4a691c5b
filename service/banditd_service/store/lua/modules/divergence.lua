-- The Bernoulli divergence, for q strictly between 0 and 1.
local log = math.log

return function(p, q)
  if p <= 0 then return log(1 / (1 - q)) end
  if p >= 1 then return log(1 / q) end
  return p * log(p / q) + (1 - p) * log((1 - p) / (1 - q))
end
