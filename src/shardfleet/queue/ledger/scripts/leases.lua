-- A shard's way from begun to done or failed.

--# begin
notice_amnesia()
advance_clock()
local working = (meta.state == 'running' or meta.state == 'partial') and not too_many_failed()
if not working or meta.amnesia or now < tonumber(meta.grants_after or 0) or not alive(A.consumer) then
  return cjson.encode({now = now})
end
local shards = A.shards
local known = call('HMGET', P .. 'shards', unpack(shards))
local done = call('HMGET', P .. 'done', unpack(shards))
local failed = call('HMGET', P .. 'failed', unpack(shards))
local leases = call('HMGET', P .. 'leases', unpack(shards))
local verdicts, granted, fields = {}, {}, {}
for i, shard in ipairs(shards) do
  local holder, token
  if leases[i] then holder, token = owner(leases[i]) end
  local verdict = 'granted'
  if not known[i] then
    verdict = meta.synced and 'unknown' or 'wait'
  elseif tonumber(known[i]) > A.generations[i] or done[i] or failed[i] then
    verdict = 'unwanted'
  elseif holder and holder ~= A.consumer and alive(holder) then
    verdict = 'held'
  elseif holder == A.consumer and token > A.token and not A.peek then
    verdict = 'held' -- a call that timed out has arrived after a later one
  else
    if holder and holder ~= A.consumer and not A.peek then lose(shard, holder) end
    granted[#granted + 1] = shard
    fields[#fields + 1] = shard
    fields[#fields + 1] = A.consumer .. ' ' .. A.token
  end
  verdicts[i] = verdict
end
local histories, losses = {}, {}
if #granted > 0 then
  local tried = call('HMGET', P .. 'history', unpack(granted))
  local lost = call('HMGET', P .. 'losses', unpack(granted))
  for i, shard in ipairs(granted) do
    histories[shard] = tried[i] or nil
    losses[shard] = tonumber(lost[i])
  end
end
if #granted > 0 and not A.peek then
  call('HSET', P .. 'leases', unpack(fields))
  call('SADD', P .. 'held:' .. A.consumer, unpack(granted))
  call('ZREM', P .. 'waiting', unpack(granted))
  if call('EXISTS', P .. 'pace') == 0 then
    call('RPUSH', P .. 'pace', whole(now) .. ' ' .. call('HLEN', P .. 'done'))
  end
end
return cjson.encode({now = now, verdicts = verdicts, histories = histories, losses = losses})

--# release
-- Ends leases with no output. A history records the try, and a failure parks the shard.
local released = false
for _, shard in ipairs(A.shards) do
  if call('HGET', P .. 'leases', shard) == A.consumer .. ' ' .. A.token then
    released = true
    unlease(shard, A.consumer)
    if A.history then call('HSET', P .. 'history', shard, A.history) end
    if A.log and A.log ~= '' then keep_shard_log(shard, A.log) end
    if A.failure then
      call('HSET', P .. 'failed', shard, A.failure)
      call('SREM', P .. 'queued', shard)
      stat('dead_letters')
    elseif A.cause then
      stat('retries:' .. A.cause)
    end
  end
end
trim_logs()
return cjson.encode({released = released, reconcile = needs_reconcile()})

--# finish
-- Marks outputs as committed. Empty counts mean "someone else's, receipt not read"; real ones replace
-- whatever stood before, so totals always follow the receipt that was last found to be true.
local known = call('HMGET', P .. 'shards', unpack(A.shards))
local before = call('HMGET', P .. 'done', unpack(A.shards))
local sums, fields, settled, won, buckets, seconds = {}, {}, {}, {}, {}, 0
local slow = tonumber(call('ZRANGE', P .. 'slowest', -A.slowest, -A.slowest, 'WITHSCORES')[2] or -1)
for i, shard in ipairs(A.shards) do
  local wanted = known[i] and tonumber(known[i]) <= A.generations[i] or not known[i] and not meta.synced
  local counts = A.counts[i]
  if wanted then settled[#settled + 1] = shard end
  if wanted and before[i] ~= counts and not (before[i] and counts == '') then
    fields[#fields + 1] = shard
    fields[#fields + 1] = counts
    add_counts(sums, before[i], -1)
    add_counts(sums, counts, 1)
    if counts == '' then set_meta('dirty', now) end
    if A.buckets[i] ~= '' and (not before[i] or before[i] == '') then
      won[#won + 1] = A.seconds[i] .. ' ' .. whole(A.sizes[i])
      buckets[A.buckets[i]] = (buckets[A.buckets[i]] or 0) + 1
      seconds = seconds + A.seconds[i]
      if A.seconds[i] > slow then
        call('ZADD', P .. 'slowest', A.seconds[i], shard)
        call('ZREMRANGEBYRANK', P .. 'slowest', 0, -A.slowest - 1)
      end
    end
  end
end
if #fields > 0 then call('HSET', P .. 'done', unpack(fields)) end
apply_counts('counts', sums)
if #settled > 0 then
  for _, key in ipairs({'leases', 'failed', 'history', 'losses', 'offers'}) do
    call('HDEL', P .. key, unpack(settled))
  end
  for _, key in ipairs({'waiting', 'stragglers'}) do call('ZREM', P .. key, unpack(settled)) end
  call('SREM', P .. 'queued', unpack(settled))
  if A.consumer then call('SREM', P .. 'held:' .. A.consumer, unpack(settled)) end
end
for bucket, count in pairs(buckets) do stat('duration:' .. bucket, count) end
if #won > 0 then stat('duration_sum', seconds) end
if #won > 0 and A.consumer then
  call('LPUSH', P .. 'samples', unpack(won, 1, math.min(#won, 8)))
  call('LTRIM', P .. 'samples', 0, 63)
  local last = call('LINDEX', P .. 'pace', -1)
  if not last or now - tonumber(string.match(last, '%d+')) >= 1000 then
    call('RPUSH', P .. 'pace', whole(now) .. ' ' .. call('HLEN', P .. 'done'))
    call('LTRIM', P .. 'pace', -120, -1)
  end
  if A.instance then
    local machine = cjson.decode(call('HGET', P .. 'machines', A.instance) or '{"shards":0,"counts":{}}')
    machine.shards = machine.shards + #won
    for name, amount in pairs(sums) do machine.counts[name] = (machine.counts[name] or 0) + amount end
    call('HSET', P .. 'machines', A.instance, cjson.encode(machine))
  end
elseif #fields > 8 and not A.consumer then
  call('DEL', P .. 'pace') -- outputs found in the store say nothing of today's rate
end
for shard, text in pairs(A.logs) do keep_shard_log(shard, text) end
if next(A.logs) then trim_logs() end
age_keys()
return cjson.encode(needs_reconcile())

--# scene
-- What the blame rules look at.
local peers = {}
for _, consumer in ipairs(call('ZRANGEBYSCORE', P .. 'beats', meta.clock or 0, 'inf')) do
  local record = cjson.decode(call('HGET', P .. 'consumers', consumer))
  local able = record.state == 'loading' or record.state == 'idle' or record.state == 'busy'
  if consumer ~= A.consumer and record.seat and able then
    peers[#peers + 1] = {record.seat, record.streak, record.done, record.failed, record.slot}
  end
end
local done_elsewhere, failed_elsewhere = 0, {}
for _, shard in ipairs(A.suspects) do
  done_elsewhere = done_elsewhere + call('HEXISTS', P .. 'done', shard)
  for _, charge in ipairs(cjson.decode(call('HGET', P .. 'history', shard) or '{"charges":[]}').charges) do
    if charge.seat ~= A.seat then failed_elsewhere[#failed_elsewhere + 1] = shard end
  end
end
return cjson.encode({
  now = now, peers = peers, refunds = hash('refunds'), done_elsewhere = done_elsewhere,
  failed_elsewhere = failed_elsewhere,
})

--# tally
local done, charged = call('HLEN', P .. 'done'), 0
for _, history in ipairs(call('HRANDFIELD', P .. 'history', 100, 'WITHVALUES')) do
  if string.find(history, '"charges":[{', 1, true) then charged = charged + 1 end
end
local left = call('HLEN', P .. 'shards') - done - call('HLEN', P .. 'failed')
return cjson.encode({done, left, tonumber(meta.retried or 0), charged})

--# spare_work
-- For an idle consumer: a shard that waits behind a busy one, else the shards that have run longest.
if meta.state ~= 'running' then return '{}' end
for _, shard in ipairs(call('ZRANGEBYSCORE', P .. 'waiting', 0, now, 'LIMIT', 0, 16)) do
  local offer = call('HGET', P .. 'offers', shard)
  local taken = call('HEXISTS', P .. 'done', shard) + call('HEXISTS', P .. 'failed', shard)
    + call('HEXISTS', P .. 'leases', shard)
  if offer and taken == 0 then
    call('ZADD', P .. 'waiting', whole(now + A.reserve_ms), shard)
    return cjson.encode({waiting = offer})
  end
  call('ZREM', P .. 'waiting', shard)
end
local stragglers = {}
for _, shard in ipairs(A.backups and call('ZRANGEBYSCORE', P .. 'stragglers', 0, now - A.floor_ms, 'LIMIT', 0, 8) or {}) do
  local lease = call('HGET', P .. 'leases', shard)
  local record = lease and call('HGET', P .. 'consumers', (owner(lease)))
  local offer = call('HGET', P .. 'offers', shard)
  if record and offer then
    local elapsed = now - tonumber(call('ZSCORE', P .. 'stragglers', shard))
    record = cjson.decode(record)
    local progress = (record.shard_progress or {})[shard]
    stragglers[#stragglers + 1] = {offer, elapsed / 1000, progress or 0}
  end
end
return cjson.encode({stragglers = stragglers, samples = #stragglers > 0 and call('LRANGE', P .. 'samples', 0, -1) or {}})

--# claim_backup
-- A shard gets one backup, ever: if that is slow too, the shard is what is slow.
call('ZREM', P .. 'stragglers', A.shard)
if call('HEXISTS', P .. 'leases', A.shard) == 0 or call('SADD', P .. 'raced', A.shard) == 0 then return 'false' end
stat('backups')
event('backup', 'Racing the straggler ' .. A.shard .. '.', A.consumer)
return 'true'
