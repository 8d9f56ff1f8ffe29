//! Misuses that the types rule out. Each is beside its correct twin, which shows that nothing else
//! keeps it from compiling.

macro_rules! misuse {
    ($name:ident, $code:literal, wrong: $wrong:literal, right: $right:literal) => {
        #[doc = concat!("```compile_fail,", $code, "\n", misuse!(@in $wrong), "\n```\n```no_run\n", misuse!(@in $right), "\n```")]
        struct $name;
    };
    (@in $body:literal) => {
        concat!(
            "use rfabric::*;\n",
            "fn f(endpoint: Endpoint, peer: Peer, mut buffer: Buffer, region: Region) -> Result<()> {\n",
            $body,
            "\nOk(()) }"
        )
    };
}

misuse!(ReadingABufferInFlight, "E0382",
    wrong: "let receiving = endpoint.receive(buffer).start()?; let _ = buffer[0];",
    right: "let receiving = endpoint.receive(buffer).start()?; let _ = receiving.wait(None)?.buffer[0];");

misuse!(KeepingASliceOfABufferInFlight, "E0505",
    wrong: "let bytes = &mut buffer[..]; endpoint.send(peer, buffer).post(0)?; bytes[0] = 1;",
    right: "let bytes = &mut buffer[..]; bytes[0] = 1; endpoint.send(peer, buffer).post(0)?;");

misuse!(PostingABufferTwice, "E0382",
    wrong: "endpoint.send(peer, buffer).post(0)?; endpoint.send(peer, buffer).post(1)?;",
    right: "buffer = endpoint.send(peer, buffer).wait(None)?.buffer; endpoint.send(peer, buffer).post(1)?;");

misuse!(SharingABuffer, "E0277",
    wrong: "fn shared(_: impl Clone) {} shared(buffer);",
    right: "fn shared(_: impl Clone) {} shared(endpoint);");

misuse!(ReceivingIntoTheStack, "E0308",
    wrong: "let mut bytes = [0u8; 8]; endpoint.receive(&mut bytes).post(0)?;",
    right: "let bytes = [0u8; 8]; endpoint.receive(endpoint.buffer_from(bytes)?).post(0)?;");

misuse!(SendingBeforeEnabling, "E0599",
    wrong: "endpoint.domain().endpoint()?.send(peer, buffer).post(0)?;",
    right: "endpoint.domain().endpoint()?.enable()?.send(peer, buffer).post(0)?;");

misuse!(ConfiguringAfterEnabling, "E0382",
    wrong: "let mut new = endpoint.domain().endpoint()?; new.enable()?; new.set_option(raw::EndpointOption::MAX_MSG_SIZE, 1)?;",
    right: "let mut new = endpoint.domain().endpoint()?; new.set_option(raw::EndpointOption::MAX_MSG_SIZE, 1)?; new.enable()?;");

misuse!(ViewingARegionAsASlice, "E0308",
    wrong: "let bytes: &[u8] = &region;",
    right: "let bytes: &[u8] = &region.to_vec();");

misuse!(UsingARegionAfterItsDrop, "E0505",
    wrong: "let words = region.words(); drop(region); let _ = words.len();",
    right: "let words = region.words(); let _ = words.len(); drop(region);");

misuse!(KeepingASliceOfExposedMemory, "E0505",
    wrong: "let mut bytes = vec![0u8; 8]; let kept = &bytes[..]; endpoint.expose_owned(bytes, Rights::Write)?; kept.len();",
    right: "let mut bytes = vec![0u8; 8]; let kept = bytes.clone(); endpoint.expose_owned(bytes, Rights::Write)?; kept.len();");

misuse!(ExposingBorrowedMemory, "E0597",
    wrong: "let mut bytes = [0u8; 8]; endpoint.expose_owned(&mut bytes, Rights::Write)?;",
    right: "let bytes = [0u8; 8]; endpoint.expose_owned(bytes, Rights::Write)?;");

misuse!(ExposingSharedBytesForWriting, "E0277",
    wrong: "endpoint.expose_owned(std::sync::Arc::<[u8]>::from([0; 8]), Rights::Write)?;",
    right: "endpoint.expose_shared(&endpoint.share(std::sync::Arc::<[u8]>::from([0; 8]))?)?;");

misuse!(FencingAReceive, "E0599",
    wrong: "endpoint.receive(buffer).fenced().post(0)?;",
    right: "endpoint.send(peer, buffer).fenced().post(0)?;");

misuse!(AtomicsOnWhatIsNoNumber, "E0277",
    wrong: "endpoint.fetch(peer, region.key(), AtomicOp::SUM, &[true])?.wait(None)?;",
    right: "endpoint.fetch(peer, region.key(), AtomicOp::SUM, &[1u8])?.wait(None)?;");
